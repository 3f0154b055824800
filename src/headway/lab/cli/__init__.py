"""The `headway` command: its arguments, what each command does, and files that users name."""
