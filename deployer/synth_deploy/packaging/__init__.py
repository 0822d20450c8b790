"""Everything that happens before an upload: choose the task's files and resolve its packages."""
