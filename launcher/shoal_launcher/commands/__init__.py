"""One module for each command. None imports anything heavy before it runs."""
