"""What the operators' commands find out and do. Printing is left to the command line."""
