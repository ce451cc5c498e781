// Package access says what each user may do, and notes what they did.
//
//	rpc's guard ─► Users.Check ─► EndRevoked ─► Recorder ─► the handler
//
// A user's certificate never expires and holds no role, so it counts only while Users has its key.
// Curators ask their records. Nodes ask the copy that they last heard and saved, which needs no quorum.
package access

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/validation"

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
	case user.GetRole() < least, user.GetRole() == pb.UserRole_USER_ROLE_UNSPECIFIED:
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
	case pb.Permission_PERMISSION_USER:
		return pb.UserRole_USER_ROLE_DEVELOPER
	case pb.Permission_PERMISSION_READ:
		return pb.UserRole_USER_ROLE_VIEWER
	case pb.Permission_PERMISSION_OPERATE:
		return pb.UserRole_USER_ROLE_OPERATOR
	default:
		return pb.UserRole_USER_ROLE_ADMIN
	}
}

// RoleName returns "developer", "viewer", "operator" or "admin".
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

// maxNamespaces keeps the list of all users within one message.
const maxNamespaces = 32

// CheckRole says why no user can have a role with these namespaces.
func CheckRole(role pb.UserRole, namespaces []string) error {
	switch developer := role == pb.UserRole_USER_ROLE_DEVELOPER; {
	case role == pb.UserRole_USER_ROLE_UNSPECIFIED || pb.UserRole_name[int32(role)] == "":
		return errors.New("a user's role must be admin, operator, viewer or developer")
	case !developer && len(namespaces) > 0:
		return fmt.Errorf("the role %s counts in every namespace: for some alone, use the role developer", RoleName(role))
	case developer && len(namespaces) == 0:
		return errors.New("a developer needs at least one namespace")
	case len(namespaces) > maxNamespaces:
		return fmt.Errorf("a developer can have %d namespaces, and these are %d", maxNamespaces, len(namespaces))
	}
	for _, namespace := range namespaces {
		if len(validation.IsDNS1123Label(namespace)) > 0 {
			return fmt.Errorf("%.80q cannot be a namespace: use up to 63 lower-case letters and digits, with - between them", namespace)
		}
	}
	return nil
}

// InKubernetes returns the user whose Kubernetes certificate has these groups, or nil if it is no user's.
// It fails if the certificate no longer counts.
func (u Users) InKubernetes(groups []string) (user *pb.User, err error) {
	for _, group := range groups {
		if rest, ok := strings.CutPrefix(group, identity.UserGroupPrefix); ok {
			id, name, _ := strings.Cut(rest, ":")
			user = u[id]
			if role, own := identity.UserGroups(user); user == nil || own != group || !slices.Contains(groups, role) {
				return nil, fmt.Errorf("this key is no longer %q's: ask an admin for a new invitation", name)
			}
		}
	}
	return user, nil
}
