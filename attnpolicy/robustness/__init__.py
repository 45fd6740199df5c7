"""Play a policy under perturbed frames, and judge how much of its score it keeps."""
