"""CSV files and workbooks, from bytes to features."""
