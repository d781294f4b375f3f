"""Records ops, follows non-finite values, and maps them to modules and source lines. It judges nothing."""
