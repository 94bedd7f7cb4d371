"""What goes into the step and what comes out of it: events, updates, alerts and rejections."""
