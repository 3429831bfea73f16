"""Runs the main job and saves the top of its report as docs/report.png.

Needs Chromium on PATH. Arguments are passed on to run.py.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[1]
PICTURE = ROOT / "docs" / "report.png"
WIDTH = 940
FIRST_SECTION_LEFT_OUT = "Stock against optimized"


def main():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        sys.exit("error: Chromium is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        words = ["tracking.enabled=false", f"hydra.run.dir={folder}", *sys.argv[1:]]
        if status := subprocess.call([sys.executable, ROOT / "run.py", *words]):
            sys.exit(status)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page(viewport={"width": WIDTH, "height": 900})
            page.goto(Path(folder, "report.html").as_uri())
            end = page.get_by_role("heading", name=FIRST_SECTION_LEFT_OUT).bounding_box()["y"]
            area = {"x": 0, "y": 0, "width": WIDTH, "height": end - 8}
            page.screenshot(path=PICTURE, clip=area, full_page=True)
    print(f"Saved {PICTURE}")


if __name__ == "__main__":
    main()
