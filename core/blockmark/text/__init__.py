"""From the characters that a user sent to the tokens that a scheme scores."""
