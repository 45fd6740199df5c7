"""Test a policy under perturbations, in live games or on a recording, and reproduce what breaks it."""
