"""What each stage minimises: its losses, its noise and its gradients."""
