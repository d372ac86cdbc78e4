"""Pictures with boxes: their annotation files, their records, and SSD's augmentation."""
