"""The contact sheet: one frame under each perturbation, at each severity."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from attnpolicy.envs import describe, open_worlds
from attnpolicy.frames import Pixels
from attnpolicy.pictures import fit
from attnpolicy.recordings import open_recording

from .core import Perturbation

LABEL, GAP = 16, 3
ROWS = 9  # perturbations in a column
SEEDS = 16
SHOWN_STEP = 100  # far enough in for something to be happening


def sample_frame(recording: Path | None, env_id: str) -> Pixels:
    """A frame from early in a recording, or else in a game of random play."""
    if recording is not None:
        return deque(islice(open_recording(recording).frames(), SHOWN_STEP), maxlen=1)[0]
    with open_worlds(describe(env_id), 1) as [world]:
        world.start(0)
        arrival = world.receive()
        for action in np.random.default_rng(0).integers(len(world.actions), size=SHOWN_STEP):
            if not (arrival.terminated or arrival.truncated):
                world.send(int(action))
                arrival = world.receive()
        return arrival.frame


def contact_sheet(rows: Sequence[Sequence[Perturbation]], frame: Pixels, side: int) -> Image.Image:
    """Show the frame clean and then under each of a row's perturbations, with its longer side `side`."""
    clean = fit(frame, side)
    across, down = clean.shape[1] + GAP, clean.shape[0] + LABEL + GAP
    block = (1 + max(map(len, rows))) * across + 4 * GAP
    columns = min(3, -(-len(rows) // ROWS))
    height = -(-len(rows) // columns)
    sheet = Image.new("RGB", (columns * block - 3 * GAP, height * down), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(LABEL - 4)
    for number, row in enumerate(rows):
        left, top = GAP + number // height * block, number % height * down
        # Some act on a share of the frames, so take the seed under which the mildest shows most.
        seed = max(range(SEEDS), key=lambda s: cv2.norm(row[0](clean, s), clean))
        tiles = [(row[0].name, clean), *((f"{p.strength:g}", fit(p(frame, seed), side)) for p in row)]
        for place, (label, tile) in enumerate(tiles):
            sheet.paste(Image.fromarray(tile), (left + place * across, top + LABEL))
            x, anchor = (left, "ld") if place == 0 else (left + (place + 1) * across - GAP, "rd")
            pen.text((x, top + LABEL), label, "black", font, anchor)
    return sheet
