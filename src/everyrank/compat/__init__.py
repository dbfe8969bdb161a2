"""What it takes to recognise the stored work of earlier releases."""
