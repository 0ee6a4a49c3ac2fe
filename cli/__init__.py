"""The command line: arguments and printing. Each command imports its job late, for a quick help."""
