"""Making instruction data from labels, and labels from photographs."""
