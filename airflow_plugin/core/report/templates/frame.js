// Makes a page at home in Airflow: it follows the theme, the width of the screen and the run.
(() => {
  const root = document.documentElement, {watch, state} = document.currentScript.dataset;
  const isFramed = parent !== window, airflow = parent.document.documentElement;

  function followTheme() {
    const chosen = isFramed ? (airflow.classList.contains("dark") ? "dark" : "light") : localStorage.getItem("theme");
    root.style.colorScheme = chosen === "dark" || chosen === "light" ? chosen : "";
  }
  followTheme();

  if (isFramed) {
    root.classList.add("framed");
    new MutationObserver(followTheme).observe(airflow, {attributeFilter: ["class"]});
    // On a phone, Airflow's frame is wider than the screen.
    const fit = () => root.style.setProperty("--visible", `${Math.max(280, parent.innerWidth - Math.max(0, frameElement.getBoundingClientRect().left))}px`);
    fit();
    addEventListener("resize", fit);
    // A link in the frame may not lead Airflow's own window elsewhere, but one in Airflow's page may.
    addEventListener("click", event => {
      const link = event.target.closest("a[target=_top]");
      if (link && !event.ctrlKey && !event.metaKey && new URL(link.href).origin === location.origin) {
        event.preventDefault();
        Object.assign(parent.document.createElement("a"), {href: link.href}).click();
      }
    });
  }

  async function followRun() {
    const reply = document.hidden ? null : await fetch(watch).catch(() => null);
    if (reply?.ok && await reply.text() !== state) location.reload();
    else if (![401, 403].includes(reply?.status)) setTimeout(followRun, 3000);
  }
  if (watch) setTimeout(followRun, 3000);
})();
