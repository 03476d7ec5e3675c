"""SavedModels and Keras files, which ship as TFLite."""
