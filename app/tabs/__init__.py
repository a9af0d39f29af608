"""The page's tabs. Each module has a `build` function, which `TABS` in app/page.py lists."""
