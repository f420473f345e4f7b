"""Python as text: reading task files, analysing names and splicing files together."""
