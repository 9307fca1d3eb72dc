"""The built-in data sets and the table reader."""
