// Package access says what each user may do, and notes what they did.
//
//	rpc's guard ─► Users.Check ─► EndRevoked ─► Recorder ─► the handler
//
// A user's certificate never expires and holds no role, so it counts only while Users has its key.
// Curators ask their records. Nodes ask the copy that they last heard and saved, which needs no quorum.
package access

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/trust/identity"
	pb "metropolis.local/proto/metropolis/v1"
)

// Users holds the users by the IDs of their keys. Once it is shared, it does not change.
type Users map[string]*pb.User

// Check says why a user's certificate does not give a permission. Its error is for the caller.
func (u Users) Check(caller identity.Caller, need pb.Permission) error {
	switch user, least := u[caller.ID], leastRole(need); {
	// A key that was revoked and invited again under another name has a certificate for each.
	case user == nil || user.GetName() != caller.Name:
		return status.Errorf(codes.PermissionDenied, "this key is no longer %q's: ask an admin for a new invitation", caller.Name)
	case user.GetRole() < least:
		return status.Errorf(codes.PermissionDenied, "%s has the role %s, and this needs the role %s", caller.Name, RoleName(user.GetRole()), RoleName(least))
	}
	return nil
}

// Has reports whether any key is name's.
func (u Users) Has(name string) bool {
	for _, user := range u {
		if user.GetName() == name {
			return true
		}
	}
	return false
}

func leastRole(need pb.Permission) pb.UserRole {
	switch need {
	case pb.Permission_PERMISSION_READ:
		return pb.UserRole_USER_ROLE_VIEWER
	case pb.Permission_PERMISSION_OPERATE:
		return pb.UserRole_USER_ROLE_OPERATOR
	default:
		return pb.UserRole_USER_ROLE_ADMIN
	}
}

// RoleName returns "viewer", "operator" or "admin".
func RoleName(role pb.UserRole) string {
	return strings.ToLower(strings.TrimPrefix(role.String(), "USER_ROLE_"))
}

// With no colon, a name cannot be one that Kubernetes or Metropolis gives rights to.
var validName = regexp.MustCompile(`^[a-z0-9]([-a-z0-9._@]{0,61}[a-z0-9])?$`)

// CheckName says why no user can have a name.
func CheckName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%.80q cannot be a user's name: use up to 63 lower-case letters and digits, with . - _ or @ between them", name)
	}
	return nil
}

// CheckKubernetes says why a Kubernetes certificate with these groups no longer counts.
func (u Users) CheckKubernetes(groups []string) error {
	for _, group := range groups {
		if rest, ok := strings.CutPrefix(group, identity.UserGroupPrefix); ok {
			id, name, _ := strings.Cut(rest, ":")
			if role, own := identity.UserGroups(u[id]); u[id] == nil || own != group || !slices.Contains(groups, role) {
				return fmt.Errorf("this key is no longer %q's: ask an admin for a new invitation", name)
			}
		}
	}
	return nil
}
