"""Record the README's animation from the real app: two stories, and then a training run.

It needs the test dependencies, and Chromium on PATH or in $CHROMIUM.
"""

import io
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

from app import server
from app.page import build
from app.registry import load_registry

GIF_PATH = Path(__file__).parent.parent / "docs/screenshot.gif"
MAX_GIF_BYTES = 2_000_000
SEED, MAX_TOKENS = "1", "110"
WORDS_PER_FRAME, STEPS_PER_FRAME = 15, 60
FRAME_MS, LAST_FRAME_MS = 450, 3000
Frame = tuple[Image.Image, int]  # an image and its duration in milliseconds


def record_stories(page: Page) -> Iterator[Frame]:
    page.locator("#stories-1 .card").wait_for()
    page.get_by_text("Sampling").click()
    page.get_by_label("Seed").fill(SEED)
    page.get_by_label("Maximum tokens").fill(MAX_TOKENS)
    page.get_by_text("Sampling").click()
    page.get_by_role("button", name="Write").click()
    words_js = "(document.querySelector('#stories-0 .story')?.textContent.split(' ').length ?? 0)"
    yield from capture_frames(page, words_js, WORDS_PER_FRAME)


def record_training(page: Page) -> Iterator[Frame]:
    page.get_by_role("tab", name="Train").click()
    page.get_by_role("button", name="Train").click()
    page.locator("#train .circle").wait_for()
    step_js = "+document.querySelector('[role=progressbar]').ariaValueNow"
    yield from capture_frames(page, step_js, STEPS_PER_FRAME)


def capture_frames(page: Page, progress_js: str, stride: int) -> Iterator[Frame]:
    """Yield a frame for each `stride` of progress, so that a slow machine gives the same GIF."""
    idle_js = "!document.querySelector('[aria-busy=true]')"
    while not page.evaluate(idle_js):
        progress = page.evaluate(progress_js)
        yield Image.open(io.BytesIO(page.screenshot())), FRAME_MS
        page.wait_for_function(f"{progress_js} >= {progress + stride} || {idle_js}", polling=50)
    yield Image.open(io.BytesIO(page.screenshot())), LAST_FRAME_MS


def record() -> list[Frame]:
    url = server.launch(build(load_registry([])), "127.0.0.1", None)
    with sync_playwright() as playwright:
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1180, "height": 1160})
        page.set_default_timeout(120_000)
        page.goto(url)
        *partial_stories, finished_stories = record_stories(page)
        # The finished stories come first, since some viewers show only the first frame.
        return [finished_stories, *record_training(page), *partial_stories]


if __name__ == "__main__":
    images, durations = zip(*record(), strict=True)
    images[0].save(GIF_PATH, save_all=True, append_images=images[1:], duration=durations, loop=0)
    size = GIF_PATH.stat().st_size
    if size > MAX_GIF_BYTES:
        sys.exit(f"{GIF_PATH} has {size:,} bytes, over {MAX_GIF_BYTES:,}. Take fewer frames.")
    print(f"{GIF_PATH}: {len(images)} frames, {size:,} bytes")
