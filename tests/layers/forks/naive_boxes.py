"""Boxes one at a time, in float64."""


def overlap(a, b, last_pixel=0):
    width, height = (min(a[k + 2], b[k + 2]) - max(a[k], b[k]) + last_pixel for k in (0, 1))
    if width <= 0 or height <= 0:
        return 0
    areas = sum((box[2] - box[0] + last_pixel) * (box[3] - box[1] + last_pixel) for box in (a, b))
    return width * height / (areas - width * height)


def survivors(rows, threshold, eta=1, last_pixel=0):
    """Of rows that come best first and end in a box."""
    kept = []
    for row in rows:
        if all(overlap(row[-4:], other[-4:], last_pixel) <= threshold for other in kept):
            kept.append(row)
            if threshold > 0.5:
                threshold *= eta
    return kept


def around(x, y, width, height):
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
