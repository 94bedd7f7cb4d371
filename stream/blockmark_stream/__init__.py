"""Events, the pipeline step that turns them into updates, and the shells around it."""
