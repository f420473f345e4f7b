"""`kopt bench`, and the loopback server that it and the tests talk to."""
