"""What keeps the programs and the stored results of earlier releases working."""
