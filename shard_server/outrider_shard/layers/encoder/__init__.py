"""The layers of encoders, over packed sequences whose tokens all see each other."""
