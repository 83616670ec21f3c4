"""Starting, watching and restarting processes, from both the parent's side and the child's."""
