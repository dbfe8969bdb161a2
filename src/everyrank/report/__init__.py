"""Tables, plots and the page, built from the records and never from logs."""
