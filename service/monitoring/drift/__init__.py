"""Whether live traffic has changed, how, and what that costs in accuracy."""
