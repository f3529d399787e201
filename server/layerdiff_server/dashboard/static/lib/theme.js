// Light and dark. The colours are in css/theme.css; charts read them from there.

const root = document.documentElement;

export const color = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();
export const colors = (name) => color(name).split(/,\s*/);
export const onThemeChange = (action) => addEventListener("themechange", action);

export function toggleTheme() {
  root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
  try {
    localStorage.setItem("layerdiff.theme", root.dataset.theme);
  } catch {
    // Storage is blocked: the choice lasts for this page.
  }
  dispatchEvent(new Event("themechange"));
}
