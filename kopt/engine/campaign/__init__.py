"""A campaign's life: runs, audits, resuming and interrupts."""
