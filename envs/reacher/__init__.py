"""The built-in Reacher: `physics` moves the arms, `env` makes episodes of that, and `render` draws them."""
