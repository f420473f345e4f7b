"""What the user takes away: the exported files and the code that runs in them."""
