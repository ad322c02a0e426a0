// The form for the view token also takes a whole link, and keeps the actor that either address names.

const form = document.querySelector("form");

form.addEventListener("submit", () => {
  const [, token, actor] = /token=([^&#\s]+)[^#\s]*(#\w+)?/.exec(form.token.value) ?? [];
  form.token.value = token ?? form.token.value.trim();
  form.action = location.pathname + (actor ?? location.hash);
});
