// A proxy may serve this page as /prefix, where relative addresses would miss the prefix.
if (!location.pathname.endsWith("/")) {
  location.replace(`${location.origin}${location.pathname}/${location.search}`);
}
