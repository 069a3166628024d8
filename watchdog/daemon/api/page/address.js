// The page's addresses: `#incident=ID` for one incident, and `#page=2&find=WORDS` for a part of the list.
// They are fragments, so that they work behind a proxy at any path.

export const LONGEST_SEARCH = 200; // The daemon refuses a longer one.

export const incidentAddress = (id) => `#${new URLSearchParams({ incident: id })}`;
export const listAddress = (page, find) => `#${new URLSearchParams({ page, ...(find && { find }) })}`;

// Returns what the current address asks for. A part that makes no sense gets its default.
export function currentAddress() {
  const parts = new URLSearchParams(location.hash.slice(1));
  return {
    incident: parts.get("incident")?.trim().slice(0, LONGEST_SEARCH) ?? "",
    page: /^[1-9]\d{0,8}$/.test(parts.get("page")) ? Number(parts.get("page")) : 1,
    find: parts.get("find")?.slice(0, LONGEST_SEARCH) ?? "",
  };
}
