"""Draw a policy's saliency maps, and measure how far each can be trusted."""
