// A classic script, so that the theme is set before anything is drawn.
{
  let theme = null;
  try {
    theme = localStorage.getItem("layerdiff.theme");
  } catch {
    // Storage is blocked: follow the system.
  }
  document.documentElement.dataset.theme =
    theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
}
