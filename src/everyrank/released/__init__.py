"""What study folders made by earlier releases import, under the names they know."""
