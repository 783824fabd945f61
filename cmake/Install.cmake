# The library, its headers, and what `find_package(roundel)` reads. The layout is the same in a
# prefix of its own and inside the Python package.

include(CMakePackageConfigHelpers)

install(TARGETS roundel EXPORT roundel LIBRARY DESTINATION lib)
install(DIRECTORY include/roundel DESTINATION include)
install(EXPORT roundel NAMESPACE roundel:: FILE roundel-config.cmake DESTINATION lib/cmake/roundel)
write_basic_package_version_file(roundel-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/roundel-config-version.cmake DESTINATION lib/cmake/roundel)
