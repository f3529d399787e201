// A classic script, so that the theme is set before anything is drawn.
{
  const { root } = document.currentScript.dataset;
  const address = new URL(location.href);
  if (root && address.pathname === root) {
    address.pathname += "/";
    location.replace(address);
  } else if (address.searchParams.has("token")) {
    address.searchParams.delete("token"); // it was refused, or the server would have taken it out
    history.replaceState(null, "", address);
  }
  let theme = null;
  try {
    theme = localStorage.getItem("layerdiff.theme");
  } catch {
    // Storage is blocked: follow the system.
  }
  document.documentElement.dataset.theme =
    theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
}
