// Protoc-gen-reference is a plugin for buf that writes the API's reference from its protos.
package main

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/compiler/protogen"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/pluginpb"

	pb "metropolis.local/proto/metropolis/v1"
)

const apiPackage = "metropolis.v1"

func main() {
	protogen.Options{}.Run(func(plugin *protogen.Plugin) error {
		plugin.SupportedFeatures = uint64(pluginpb.CodeGeneratorResponse_FEATURE_PROTO3_OPTIONAL)
		page := plugin.NewGeneratedFile("api.md", "")
		page.P("# API reference\n\n`make generate` writes this from the protos of `", apiPackage, "`. Each call links to its messages, and needs ",
			"any one of the [permissions](../../proto/metropolis/v1/permission.proto) beside it. [The guide](../cli.md#contexts) says how to connect.")
		for _, file := range plugin.Files {
			if file.Desc.Package() == apiPackage {
				for _, service := range file.Services {
					describe(page, service)
				}
			}
		}
		return nil
	})
}

func describe(page *protogen.GeneratedFile, service *protogen.Service) {
	page.P("\n## ", service.Desc.Name(), "\n\n", prose(service.Comments), "\n\n| Call | Needs | |\n|---|---|---|")
	for _, method := range service.Methods {
		var needs []string
		for _, permission := range proto.GetExtension(method.Desc.Options(), pb.E_Permission).([]pb.Permission) {
			needs = append(needs, strings.ToLower(strings.TrimPrefix(permission.String(), "PERMISSION_")))
		}
		page.P(fmt.Sprintf("| `%s` %s → %s | %s | %s |", method.Desc.Name(),
			link(method.Desc.Input(), "request", method.Desc.IsStreamingClient()),
			link(method.Desc.Output(), "response", method.Desc.IsStreamingServer()),
			strings.Join(needs, ", "), strings.ReplaceAll(prose(method.Comments), "|", `\|`)))
	}
}

func link(message protoreflect.MessageDescriptor, text string, stream bool) string {
	if stream {
		text = "stream"
	}
	file := message.ParentFile()
	return fmt.Sprintf("[%s](../../proto/%s#L%d)", text, file.Path(), file.SourceLocations().ByDescriptor(message).StartLine+1)
}

func prose(comments protogen.CommentSet) string {
	return strings.Join(strings.Fields(string(comments.Leading)), " ")
}
