"""The state and the work of one fit, apart from the LightningModule."""
