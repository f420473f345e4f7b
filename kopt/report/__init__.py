"""What a campaign leaves for people: the exported file, tables, plots and the page."""
