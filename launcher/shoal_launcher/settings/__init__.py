"""Every flag: how it is declared, parsed, checked and passed on to a child process."""
