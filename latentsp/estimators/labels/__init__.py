"""Read y: from labels in every form that users give to the labels that `train` takes."""
