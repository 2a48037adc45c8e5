"""The data layer: sources -> records -> examples -> batches. It knows no model."""
