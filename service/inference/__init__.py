"""From images to results, with no transport. `scorer.Scorer` is the way in."""
