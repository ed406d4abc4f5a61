"""What should happen to a deleted workspace, as functions of the facts. No I/O."""
