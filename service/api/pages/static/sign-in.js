// Asking for this same address with a key earns the cookie that lets the browser load the pages.

const WRONG_KEY = "The server does not accept that key. Check it, and try again.";

async function signIn(key) {
  if (/[^!-~]/.test(key)) return WRONG_KEY;
  const address = location.pathname;
  try {
    if ((await fetch(address, { headers: { "X-API-Key": key } })).status === 401) return WRONG_KEY;
    if ((await fetch(address)).status === 401) return "Allow cookies for this site, and try again.";
  } catch {
    return "The server cannot be reached. Check that it is running, and try again.";
  }
  sessionStorage.setItem(`laplace-serve-key ${new URL(".", location)}`, key); // where api.js looks
  location.reload();
  return "";
}

document.querySelector("form").onsubmit = async (event) => {
  event.preventDefault();
  const problem = document.getElementById("problem");
  problem.textContent = await signIn(document.getElementById("key").value.trim());
  problem.hidden = !problem.textContent;
};
