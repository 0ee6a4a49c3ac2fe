"""Fine-tuned networks on real changes of camera, height and site."""
