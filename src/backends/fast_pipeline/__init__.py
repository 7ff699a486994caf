"""The stage for what a pipeline does before and after its denoising loop."""
