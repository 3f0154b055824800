"""What turns a rule's function into a program: symbols, settings, tracing and number formats."""
